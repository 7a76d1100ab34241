// `sinkhorn_steps.cu` with blocks of one warp, for a large batch of tiny problems.
#define BLOCK_THREADS 32
#include "sinkhorn_steps.cu"
