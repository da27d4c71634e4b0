"""What the kernels' callers must know of them, without importing Triton."""

CHUNK = 64  # tokens
GATES = 5  # numbers that are kept for each token and head
LONGEST_KEY = 256  # of the delta rule, whose programs hold whole keys
CONV_SPAN = 128  # tokens that one program of the convolution takes in turn
