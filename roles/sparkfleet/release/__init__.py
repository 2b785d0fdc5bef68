"""What roles share: the plan, the agent on each node, archives and builds."""
