"""The registry of record types that a stored model may contain."""

from patchfold.landmark.neighbors.index import NeighborIndex
from patchfold.landmark.neighbors.inverted_file import InvertedFile
from patchfold.landmark.neighbors.metric_index import MetricIndex
from patchfold.landmark.neighbors.projected_index import ProjectedIndex
from patchfold.landmark.novelty.column_profile import ColumnProfile
from patchfold.landmark.novelty.novelty_scale import NoveltyScale
from patchfold.landmark.out_of_sample.adaptive import AdaptiveReconstructionMapper
from patchfold.landmark.out_of_sample.affinity import AffinityMapper
from patchfold.landmark.out_of_sample.aligned import AffineTransform, AlignedMapper, BarycentricTransform
from patchfold.landmark.out_of_sample.derived import ExtendedMapper
from patchfold.landmark.out_of_sample.elastic_net import ElasticNetMapper
from patchfold.landmark.out_of_sample.kernel_functions import (
    KernelExpansionMapper,
    KernelFunction,
    KernelReconstructionMapper,
    NormalizedKernelMapper,
)
from patchfold.landmark.out_of_sample.linear import LinearMapper
from patchfold.landmark.out_of_sample.mean_shift import MeanShiftMapper
from patchfold.landmark.out_of_sample.reconstruction import ReconstructionMapper
from patchfold.landmark.out_of_sample.regression import RbfNetworkMapper, RegressorMapper
from patchfold.landmark.out_of_sample.reranking import (
    ClassProbabilityScorer,
    DeformedDistanceScorer,
    GeodesicScorer,
    ReliabilityScorer,
    RerankingMapper,
)
from patchfold.landmark.preprocessing.counts import CountNormalization
from patchfold.landmark.preprocessing.imputation import Imputer
from patchfold.landmark.preprocessing.scaling import Scaling
from patchfold.landmark.training.classifier import Classifier

MODEL_RECORD_TYPES = (
    Classifier,
    ColumnProfile,
    CountNormalization,
    Imputer,
    InvertedFile,
    MeanShiftMapper,
    Scaling,
    AffinityMapper,
    ExtendedMapper,
    ElasticNetMapper,
    KernelFunction,
    KernelReconstructionMapper,
    KernelExpansionMapper,
    NormalizedKernelMapper,
    AdaptiveReconstructionMapper,
    AffineTransform,
    BarycentricTransform,
    AlignedMapper,
    LinearMapper,
    ReconstructionMapper,
    RbfNetworkMapper,
    RegressorMapper,
    RerankingMapper,
    ReliabilityScorer,
    DeformedDistanceScorer,
    GeodesicScorer,
    ClassProbabilityScorer,
    NoveltyScale,
    NeighborIndex,
    MetricIndex,
    ProjectedIndex,
)
