"""The demo's simulated atlas: mouse cortex with inflammatory lesions."""
