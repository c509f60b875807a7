"""Running a job: in this process, in the processes of `torchrun`, or on Ray."""
