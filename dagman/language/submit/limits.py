"""How much a description may ask for."""

FILE_CHARACTERS = 64_000_000  # of one file, or of what one program prints
LINES = 2_000_000  # of one file, and of all that one reading includes
JOBS = 1_000_000  # of one node
INCLUDE_DEPTH = 20
INCLUDES = 1_000  # in one reading
PROGRAM_SECONDS = 120
MACRO_DEPTH = 64
MACRO_CHARACTERS = 32_000_000  # produced on the way to one value
MACRO_STEPS = 100_000  # references followed on the way to one value
NODE_CHARACTERS = 4_000_000_000  # produced for all the jobs of one node
SELF_REFERENCE_CHARACTERS = 1_000_000_000  # copied by all the `a = $(a) more` lines of one reading
MEMORY_STEPS = 10_000  # of retry_request_memory_increase
