"""Callbacks for training frameworks. Each module imports its own framework, so this one imports none of them."""
