"""How much a description may ask for. docs/submit-files.md states each of these."""

FILE_CHARACTERS = 64_000_000  # of one file, or of what one program prints
JOBS = 1_000_000  # of one node
INCLUDE_DEPTH = 20
INCLUDES = 1_000  # in one reading
PROGRAM_SECONDS = 120
MACRO_DEPTH = 100
MACRO_CHARACTERS = 32_000_000  # produced on the way to one value
MACRO_STEPS = 100_000  # references followed on the way to one value
SELF_REFERENCE_CHARACTERS = 1_000_000_000  # copied by all the `a = $(a) more` lines of one reading
MEMORY_STEPS = 10_000  # of retry_request_memory_increase
