"""From rows to stored vectors: plan, prepare, pack, attend, pool."""
