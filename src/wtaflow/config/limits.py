"""The maximum value of each setting."""

# The limits are far above any published setting. They turn a typo into an immediate error.
MAX_SAMPLES = 10**7
MAX_SOLVER_STEPS = 10**5
MAX_STUDENT_STEPS = 100
MAX_TRAINING_STEPS = 10**9
MAX_MINUTES = 10**6
MAX_EPOCHS = 10**6
MAX_BATCH_SIZE = 2**20
MAX_POOL_SIZE = 2**24
MAX_CODES = 2**16
MAX_CODE_VALUES = 2**28
"""In one training step: the batch size, times the candidates, times the code's dimension."""
MAX_IMAGE_SIZE = 2**13
MAX_WIDTH = 2**14
MAX_DEPTH = 2**10
MAX_SWEEP_POINTS = 10**5
MAX_SEED = 2**63
MAX_MAGNITUDE = 10**9
"""The maximum magnitude of any number that has no limit of its own."""
