"""Carries host arrays through a GPU. Its modules import torch, so they load at first need."""

from xkern._contract import Decline, Plan, Spec


def streamed_plan(spec: Spec) -> Plan | Decline:
    """For a scheduler: a plan that streams tiles through `spec.targets` as torch tensors.

    Each tile runs on the backend that dispatch chooses there. The plan's `scratch_bytes` is the
    most that it allocates on one target.
    """
    from xkern._streaming.schedule import plan

    return plan(spec)
