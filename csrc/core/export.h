// The kernel library hides every symbol but these, which the binding calls.
#pragma once

#define SAFEOPS_API __attribute__((visibility("default")))
