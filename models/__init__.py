"""The model layer: tasks, the job queue, analyses, resolVI and REMAP."""
