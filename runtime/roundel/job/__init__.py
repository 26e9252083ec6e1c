"""The DistributedJob: one model, from which come the CRD and the operator's and the CLI's view of a job."""
