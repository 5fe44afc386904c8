"""Everything between a pipeline document and a graph launch. Knows no HTTP."""
