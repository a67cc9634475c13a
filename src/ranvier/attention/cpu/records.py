"""The CPU kernels' arguments, by name. Launchers fill these in, and kernels get them back as plain tuples.

A tensor travels with its four strides.
"""

from collections import namedtuple

OFFSET, RATIO, GIVEN = range(3)

#: `index` is a given map and its strides, `bias` is (heads, padded d), `inner` counts the queries from one coordinate
#: to the next, and `first_term` is the axis's first row among the terms.
Axis = namedtuple("Axis", "table index bias queries keys rows inner first_term kind")
#: `axes` has three entries, of which `axis_count` are real. An item of work is one of a head's `shares` of queries.
Problem = namedtuple(
    "Problem",
    "q k v mask content_bias axes axis_count term_rows heads queries keys size value_size prefix scale rel_scale"
    " masked causal seed threshold gain statistics padded_queries tasks items shares",
)
#: A thread's scratch memory.
Room = namedtuple("Room", "q_rows q_block content terms k_rows v_rows tile other_tile spare products places key_rows")
#: What a thread sums in the backward pass, and the rest of that pass's scratch memory.
Sums = namedtuple("Sums", "q content terms k v means grad_rows grad_block content_rows")
#: Where gradients go. Each is a pair of the target and whether it is wanted.
Targets = namedtuple("Targets", "q k v mask biases tables")
#: Some consecutive queries of one head.
Block = namedtuple("Block", "batch head group first count")
