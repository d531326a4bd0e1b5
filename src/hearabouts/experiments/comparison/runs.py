"""One run of a comparison: one recipe or saved model, one fold, one seed."""

from copy import replace
from dataclasses import dataclass
from pathlib import Path

from hearabouts.data.dataset import Dataset
from hearabouts.errors import DataError
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.model_evaluation import evaluate_model, find_training_clips
from hearabouts.execution.job import Job
from hearabouts.inference.card import Card
from hearabouts.inference.model import Model
from hearabouts.text import format_count
from hearabouts.training.model_cache import TrainingResult
from hearabouts.training.pipeline import load_or_train_model
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import prepare_training_data
from hearabouts.types import Seconds


@dataclass(frozen=True)
class SavedModel:
    """A model or an export that is scored as it is."""

    model: Model
    path: Path | None = None


@dataclass(frozen=True)
class Run:
    title: str
    system: Recipe | SavedModel
    fold: str | None
    seed: int
    model_file: Path
    """In the staging directory, which exists only while the comparison runs. A saved model is not copied."""

    @property
    def recipe(self) -> Recipe | None:
        return self.system if isinstance(self.system, Recipe) else None

    @property
    def priority(self) -> int:
        """Saved models run first, to fail early. Students run last, when other rows may have trained their teachers."""
        return 1 + self.recipe.method.trains_teachers if self.recipe else 0


@dataclass(frozen=True)
class RunResult:
    run: Run
    card: Card
    seconds: Seconds
    outcomes: LabeledPredictions
    notes: list[str]
    failures: list[str]
    is_cached: bool


def execute_run(dataset: Dataset, run: Run, job: Job) -> RunResult:
    """Train or reuse the model of `run`, save it as `run.model_file`, and evaluate it on the fold's test split."""
    prefix = f"Fold {run.fold}: " if run.fold else ""
    if isinstance(run.system, SavedModel):
        result, prefix = TrainingResult(run.system.model, 0.0, is_cached=True), f"{prefix}{run.title}: "
        cause = f"{run.title} was trained on the clips to score; pass the --fold that it left out, or other recordings"
    else:
        result = load_or_train_model(
            prepare_training_data(dataset, run.fold, run.system, run.seed, job), run.system, job
        )
        result.model.save(run.model_file)
        cause = "the clips to score are the training clips or copies of them; list other recordings"
    evaluation = evaluate_model(result.model, dataset, run.fold, job)
    if evaluation.is_on_training_clips:
        raise DataError(f"{dataset.format_title(run.fold)}: {cause}")
    # The run or its file has the model.
    predictions = replace(evaluation.outcomes, system_title=run.title, models=None)
    notes = [prefix + note for note in (*evaluation.notes, *_describe_teacher_leakage(run, predictions, job))]
    return RunResult(run, result.model.card, result.seconds, predictions, notes, evaluation.failures, result.is_cached)


def _describe_teacher_leakage(run: Run, predictions: LabeledPredictions, job: Job) -> list[str]:
    """Return a note if a saved teacher was trained on scored clips, which the student's card does not record."""
    teachers = run.recipe.method.load_teachers(predictions.classes) if run.recipe else []
    features = dict(zip(predictions.clips, predictions.features or (), strict=True))
    clips = {clip for teacher in teachers for clip in find_training_clips(teacher.card, features, job)}
    count = format_count(len(clips), "scored clip")
    return [f"A teacher of {run.title} was trained on {count}, so that row may be too high."] if clips else []
