from .data.checks import check as check
from .data.download import download as download
from .data.layouts import load_dataset as load_dataset
from .deployment.onnx_export import export as export
from .errors import AdaptationError as AdaptationError
from .errors import HearaboutsError as HearaboutsError
from .evaluation.metrics import Evaluation as Evaluation
from .evaluation.model_evaluation import evaluate as evaluate
from .evaluation.scoring import score as score
from .execution.dask_executor import cluster as cluster
from .execution.job import CancellationToken as CancellationToken
from .execution.progress import Progress as Progress
from .experiments.comparison.runner import compare as compare
from .experiments.demo import run_demo as run_demo
from .inference.model import Model as Model
from .inference.model import load as load
from .inference.prediction import Prediction as Prediction
from .inference.prediction import PredictionIterator as PredictionIterator
from .inference.prediction import PredictionList as PredictionList
from .reports.page import write_report as write_report
from .reports.timeline_plot import plot_timeline as plot_timeline
from .storage.cache import cache_info as cache_info
from .storage.cache import clear_cache as clear_cache
from .training.adaptation.pipeline import adapt as adapt
from .training.pipeline import train as train
from .training.recipes.loading import load_recipe as load_recipe

__version__: str
