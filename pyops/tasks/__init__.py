"""For each kind of model: its training examples, its scores, and its results for a photo."""

from pyops.tasks.base import Task
from pyops.tasks.clustering import Clustering
from pyops.tasks.depth import Depth
from pyops.tasks.detection import Detection
from pyops.tasks.instances import Instances
from pyops.tasks.keypoints import Keypoints
from pyops.tasks.labelling import Labelling
from pyops.tasks.panoptic import Panoptic
from pyops.tasks.pose import Pose
from pyops.tasks.prompted import Prompted
from pyops.tasks.proposals import Proposals
from pyops.tasks.segmentation import Segmentation
from pyops.tasks.templates import Templates

TASKS: dict[str, type[Task]] = {
    "segmentation": Segmentation,
    "pose": Pose,
    "depth": Depth,
    "detection": Detection,
    "instances": Instances,
    "keypoints": Keypoints,
    "panoptic": Panoptic,
    "prompted": Prompted,
    "labelling": Labelling,
    "clustering": Clustering,
    "proposals": Proposals,
    "templates": Templates,
}
