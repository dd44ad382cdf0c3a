"""Turn the objects that are passed to `rlhf.fit` into config keys. None of them is changed."""
