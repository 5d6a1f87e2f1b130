// Every task: see Note [Tasks].
#pragma once

#include "core/bags.h"
#include "core/conditional_scans.h"
#include "core/subscripts.h"
