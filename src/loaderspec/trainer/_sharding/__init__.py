"""Training under FSDP as one device would. All that is private to torch's FSDP is touched only here."""

from loaderspec.trainer._sharding.norms import gradient_norm
from loaderspec.trainer._sharding.shards import local_part, replicated_parameters, whole_state_dict
from loaderspec.trainer._sharding.training import Sharding, wrapping_in_fsdp
from loaderspec.trainer._sharding.units import Unit
