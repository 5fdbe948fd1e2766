"""All that the hook knows of each framework. An adapter finds the rank, tells `steps.loop` of steps and runs,
and gives `startup.start` an `Adapter`."""
