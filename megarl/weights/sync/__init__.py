"""From one set of live layouts to another: the plan, and the buckets that carry it out."""
