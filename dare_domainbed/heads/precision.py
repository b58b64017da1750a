"""What arithmetic a device really does. It is tried out, and no setting is read or changed."""

import torch

from dare_domainbed.heads.products import product

# Large enough to reach the kernels that real work uses.
_TRIAL_WIDTH = 192


def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def dependable(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Give `dtype`, or float64 while TF32, bfloat16 or autocast cuts its products short."""
    if dtype == torch.float64:
        return dtype
    identity = torch.eye(_TRIAL_WIDTH, dtype=dtype, device=device)
    values = torch.full_like(identity, 1 + 2**-20)
    whole = all(
        torch.equal(result.to(dtype), values)
        for result in (values @ identity, product(values, identity))
    )
    return dtype if whole else torch.float64
