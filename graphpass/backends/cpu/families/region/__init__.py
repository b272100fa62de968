"""The region family runs 2-D convolutions, and the ops between them, as one kernel.

    wide = Conv (x, w0)
    active = Relu (wide)
    mixed = Conv <group = 96> (active, w1)
    y = Add (mixed, wide)                     ->    y = graphpass.region_0 (x, packed0, packed1)

`members` says which ops can be in a region, `grow` forms the regions, and `translate` turns the
body of one into `stages`. `csrc/region/region.c` has an overview of the kernel.
"""
