"""Weight sync, from the trainer's layouts to the engines': the plan, and the buckets that carry it out."""
