"""The batching engine: tasks, the scheduler, KV cache slots and the driver."""
