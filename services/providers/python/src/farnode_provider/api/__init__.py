"""The messages of farnode.provider.v1. Written by generate.py."""

from .links_pb2 import *
from .node_pb2 import *
from .object_pb2 import *
from .pod_pb2 import *
from .pod_spec_pb2 import *
from .pod_status_pb2 import *
from .services_pb2 import *
from .stream_pb2 import *
