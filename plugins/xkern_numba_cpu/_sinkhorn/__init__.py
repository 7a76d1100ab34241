"""The transport solvers. docs/transport-primitives.md defines what they compute.

Planning
    `plan`, `barycenter_plan`: choose the solvers, their room and their threads.
    `geometries`: presents a grid, or a cloud whose costs are one tile, to those two as arrays.
    `distances`: the costs of such a cloud.
    `cloud_plan`: chooses between that and `bands` for Sinkhorn's primitives on a cloud.
The first attempt, with one plain kernel
    `scalings`: Sinkhorn's iteration for groups of problems. `slots` is its memory, which
    `filling` fills and `finishing` turns into results.
    `operator`: the kernel, and products with it. It lies in `panels`, or for a single problem
    that is skinny or large in `blocks`.
    `bands`: both products with a large cloud's kernel in one pass. `clouds` forms its costs.
    `lanes`: the same iteration for batches of tiny problems, one in each lane.
The solver for any eps, which takes the problems that are left over
    `solver`: the schedule, as a state machine. `state` is its memory, which `loading` fills.
    `sides`: the updates of one side.
    `strips`, `grid`: the sums, for an array and for a grid or a cloud beyond one tile.
Barycenters
    `projections`: Bregman projections, on `operator`.
Shared by all
    `turns`: how threads share a batch, and pause for signals.
    `headers`: the words in which a paused solver keeps its state.
    `schedule`: the formulas of annealing and over-relaxation, and when a first attempt stops.
"""
