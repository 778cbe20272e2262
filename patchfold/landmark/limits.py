"""Upper limits on input sizes and settings."""

MAX_COMPONENTS = 256
MAX_NEIGHBORS = 256
MAX_LANDMARKS = 200_000
#: The default limit on the number of landmarks, unless a method's spec overrides it.
DEFAULT_MAX_LANDMARKS = 2048
MAX_FEATURES = 1_000_000
