"""The operator: turns DistributedJob objects into pods, and pods into status."""
