"""All tasks, and their metrics."""

from collections.abc import Sequence

from halka.tasks.causal_lm import CausalLM
from halka.tasks.classification import ImageClassification, TextClassification
from halka.tasks.embedding import Embedding
from halka.tasks.generic import Generic
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import USERS_METRIC
from halka.tasks.multi_label import MultiLabel
from halka.tasks.object_detection import ObjectDetection
from halka.tasks.question_answering import QuestionAnswering
from halka.tasks.reranking import Reranking
from halka.tasks.speech_recognition import SpeechRecognition
from halka.tasks.task import Task
from halka.tasks.text_to_text import TextToText
from halka.tasks.token_classification import TokenClassification

# A model's task is the first that recognises it.
TASKS: dict[str, type[Task]] = {
    task.kind: task
    for task in (
        Embedding,
        MultiLabel,
        ImageClassification,
        TextClassification,
        Reranking,
        TokenClassification,
        QuestionAnswering,
        SpeechRecognition,
        ObjectDetection,
        TextToText,
        CausalLM,
        Generic,
    )
}
METRICS = {metric.name: metric for task in TASKS.values() for metric in (USERS_METRIC, *task.metrics)}


def recognised(found: ModelInputs, classes: Sequence[str]) -> Task:
    return next(task for task in TASKS.values() if task.recognises(found, classes)).of(found)
