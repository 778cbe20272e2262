"""Row identity: which rows of an input a store already holds. docs/streaming.md states the rule."""
