"""Barriers, mbarriers, atomics, asynchronous queues and tensor memory: the state that instructions act on."""
