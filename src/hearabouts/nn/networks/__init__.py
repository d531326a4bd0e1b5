"""A file for each network. Each imports torch only to build its modules, so that recipes work without it."""

from hearabouts.nn.config import Network
from hearabouts.nn.networks.compact import Compact
from hearabouts.nn.networks.cp_mobile import CpMobile
from hearabouts.nn.networks.dcase2019 import Dcase2019
from hearabouts.nn.networks.lcnn import Lcnn
from hearabouts.nn.networks.patchwise import Patchwise
from hearabouts.nn.networks.pretrained import Pretrained
from hearabouts.nn.networks.resnet import Resnet

NETWORKS: dict[str, type[Network]] = {
    network.get_name(): network for network in (Compact, Patchwise, CpMobile, Dcase2019, Lcnn, Resnet, Pretrained)
}
