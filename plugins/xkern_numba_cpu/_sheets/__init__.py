"""`pair_gradient` as matrix products with *sheets* of weights.

A sheet is a range of the rows of X against a range of the rows of Y, for one problem or a few. A
`pair_matrix` writes its s to scratch, and jobs that threads share then run one after the other:

    CENTRE     a centre and 1 / sigma, for the problem's first sheet
    MEASURE    one side's norms, and a copy of points unless they lie in whole vectors
    PAIR       `W = G Vᵀ`, if there are several vectors
    WEIGH      turns s into w, and takes out the *near* pairs, whose expansion would cancel
    MULTIPLY   one side's `x̃·Σ w − Σ w·ỹ`, and its near pairs by differences; or a wide `KᵀG`
    PRODUCT    a narrow `KᵀG`
    FOLD       adds up what the items of other jobs have left of Q

Each sum belongs to one item and has one order, so threads change no bit. Sheets are added with
compensation. A *side* is 0 for X and 1 for Y.

`plan` decides and launches, `layout` cuts a call into sheets and places their buffers, and `jobs`
lists each sheet's jobs on the record of `call`. `tasks`, `weights` and `sums` are the kernels.
"""
