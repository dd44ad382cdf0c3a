"""The one way in which a run calls users' code: rewards, tools, environments and callbacks."""
