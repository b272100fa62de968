from .api.capture import capture as capture
from .api.commands import bench as bench
from .api.commands import check as check
from .api.commands import dump as dump
from .api.commands import grad as grad
from .api.commands import optimize as optimize
from .api.commands import optimize_folder as optimize_folder
from .api.commands import save_golden as save_golden
from .api.executor import Call as Call
from .api.executor import Executor as Executor
from .api.record import record as record
from .api.session import session as session
from .api.session import session_options as session_options
from .driver.bench import Benchmark as Benchmark
from .driver.dump import Stage as Stage
from .driver.grad import GradResult as GradResult
from .driver.optimize import OptimizeResult as OptimizeResult
from .driver.optimize_folder import FolderResult as FolderResult
from .errors import GraphpassError as GraphpassError
from .errors import InputError as InputError
from .errors import InternalError as InternalError
from .pipeline.plugins import Pass as Pass
from .pipeline.plugins import PassContext as PassContext
from .verify.report import CheckReport as CheckReport
from .verify.report import MismatchError as MismatchError
from .verify.report import Verdict as Verdict

__version__: str
