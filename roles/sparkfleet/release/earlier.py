"""What pyinfra knows of the operations that come before a call of `apply`."""

from pyinfra.api.state import State


def any_operation(state: State) -> bool:
    return any(host.op_hash_order for host in state.inventory)


def may_change(state: State) -> bool:
    """Whether an operation that has been added so far may change a host."""
    if not state.check_for_changes:
        # With -y, pyinfra does not look until it executes.
        return any_operation(state)
    # An operation counts from when it is added, also while pyinfra still gathers its facts.
    return any(len(host.op_hash_order) > state.meta[host].ops_no_change for host in state.inventory)


def has_changed(state: State) -> bool:
    """Whether an operation has run a command on any host."""
    for operations in state.ops.values():
        if any(operation.operation_meta.executed for operation in operations.values()):
            return True
    return False
