"""Building a recipe on nodes. Any role that needs an environment of its own can use this:

build = Build(Recipe(stack, group="fusions"), nodes)
yield from build.problems()
if build.lacking:
    yield Change(build.lacking, build.summary(), build.run, disk_bytes=build.disk_bytes())
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Concatenate

from sparkfleet.builds import downloading, estimates, extension
from sparkfleet.builds.delivery import Delivery
from sparkfleet.builds.recipe import Recipe
from sparkfleet.builds.runtime_wheel import runtime
from sparkfleet.builds.supply import Supply
from sparkfleet.packages.archives import fetch, origin_of, supplies_of, whole_tree
from sparkfleet.packages.index import UV, Origin, Platform
from sparkfleet.packages.supplies import Unusable
from sparkfleet.release.plan import Cost, Problem
from sparkfleet.release.steps import names
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Arguments, Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds import compilers, environment, releases, supplies
from sparkfleet_runtime.node.builds.compilers import GIB
from sparkfleet_runtime.node.builds.job import Order, Tree
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.wording import some


class Build:
    """Making one surveys the nodes and writes nothing; `run` writes."""

    def __init__(self, recipe: Recipe, nodes: Sequence[Node], supply: Supply | None = None) -> None:
        self.recipe, self.stack = recipe, recipe.stack
        self.platform = Platform.of(recipe.stack)
        self.surveys = dict(zip(nodes, each(nodes, self._survey), strict=True))
        self.supply = supply or Supply()
        self.supply.surveys |= self.surveys
        self.lacking = [node for node in nodes if not self.surveys[node]["state"]["complete"]]
        self.warnings: dict[Node, str] = {}  # of this run, about the fused kernel
        self.extension_failure: str | None = None  # of this run
        self.lacks_extension = False
        self.gaining_extension: list[Node] = []  # have the release, and build it again only for that
        self._deliveries: dict[Node, Delivery | Unusable | None] = {}
        self._settle_extension()

    def problems(self) -> Iterator[Problem]:
        for node in self.lacking:
            if isinstance(refusal := self._planned_delivery(node), Unusable):
                yield Problem(node, None, str(refusal))
            folder, wheels = _wheel_folder(node), self.surveys[node]["wheelhouse"]
            remedy = f"Fill it with `sparkfleet stack wheelhouse {self.stack.name} FOLDER`."
            if folder and wheels is None:
                yield Problem(
                    node, "wheelhouse", f"there is no folder {folder} (sparkfleet_wheelhouse). {remedy}"
                )
            elif folder and not origin_of(node.settings).index_url and (missing := self._missing(node)):
                yield Problem(node, "wheelhouse", f"{folder} lacks {some(missing, most=3)}. {remedy}")

    def delivery(self, node: Node) -> Delivery | None:
        """What the node has to be sent before `run`. None without sparkfleet_supplies, or after a problem."""
        planned = self._planned_delivery(node)
        return planned if isinstance(planned, Delivery) else None

    def downloads(self, node: Node) -> list[downloading.Download]:
        """What `run` has the node download."""
        survey = self.surveys[node]
        if survey["state"]["complete"]:
            # It builds again what it has, and so from uv's cache.
            return []
        return downloading.downloads(self.recipe, survey, origin_of(node.settings))

    def cost(self) -> Cost:
        """Without the downloads. Of what the nodes are sent, only wheels have a size before they are made."""
        sent = 0
        for name, source in self.stack.sources.items():
            needy = [node for node in self.lacking if node not in self.supply.holders(source.pin)]
            if source.archive and not source.is_tree and needy:
                sent += fetch(self.stack, name, self.recipe.origin).stat().st_size * len(needy)
        return Cost(copy_bytes=sent // len(self.lacking), build=True)

    def summary(self, with_versions: bool = True) -> str:
        sources = [
            f"{name} {source.version or source.pin[:12]}" for name, source in self.stack.sources.items()
        ]
        count = len(self.recipe.pins)
        locked = "1 locked package" if count == 1 else f"{count} locked packages"
        parts = [", ".join([*sources, locked])] if with_versions else []
        for name, key in self.recipe.products.items():
            if key == self.recipe.extension and self.lacks_extension:
                parts.append(f"leave out {name}'s extension, as the other nodes do")
                continue
            holders = self.supply.holders(key)
            maker = holders[0] if holders else self.supply.makers.setdefault(key, self._builder())
            compiles = not holders and maker in self.lacking
            parts += [
                f"compile {name} on {maker.name}" if compiles else f"reuse {maker.name}'s build of {name}"
            ]
        return "; ".join(parts)

    def disk_bytes(self) -> int:
        """An estimate, without what a delivery takes. Packages that a node has are hard-linked."""
        needed = estimates.OVERHEAD + max(map(self._unpacked_bytes, self.lacking), default=0)
        if any(not self.supply.holders(key) for key in self.recipe.products.values()):
            needed += estimates.compiling_bytes(self.stack)
        return needed

    def run(self) -> None:
        with self.supply.turn:
            each(self.lacking, self._create)
            # Builds come last, so that they see the other sources.
            for name in sorted(self.stack.sources, key=lambda name: self.stack.sources[name].needs_build):
                self._add_source(name)
        each(self.lacking, self._add_runtime)
        if self.lacks_extension:
            self._leave_out_extension()
        each(self.lacking, self._finish)

    def order(self, node: Node) -> Order:
        origin = origin_of(node.settings)
        order = Order(
            folder=self.recipe.folder,
            anew=self.surveys[node]["occupied"],
            python=self.stack.python,
            uv=UV.version,
            no_index=bool(origin.supplies or (origin.wheelhouse and not origin.index_url)),
            env=self._variables(node),
        )
        if node in self.lacking and (delivery := self.delivery(node)):
            order["supplied"] = delivery.supplied
        return order

    def install_uv(self, node: Node) -> None:
        delivery = self.delivery(node)
        self.supply.install_uv(node, self.order(node), self.platform, delivery.uv_key if delivery else None)

    def tree(self, name: str) -> Tree:
        source = self.stack.sources[name]
        return Tree(
            name=name, key=source.pin, subdirectory=source.subdirectory, changes=self.recipe.changes(name)
        )

    def send_tree(self, nodes: Sequence[Node], name: str) -> Tree:
        tree = whole_tree(self.stack, name, self.recipe.origin)
        self.supply.send_tree(nodes, self.stack.sources[name].pin, tree)
        return self.tree(name)

    def compiler_variables(self, name: str) -> dict[str, str]:
        source, variables = self.stack.sources[name], {}
        if source.needs_build and (version := source.based_on):
            # The tree comes without its history, where setuptools-scm would look for a version.
            variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = f"{version.partition('+')[0]}+g{source.pin[:9]}"
        return variables | source.env

    def _survey(self, node: Node) -> releases.BuildResources:
        return node.call(
            releases.survey, self.recipe.folder, UV.version, self.stack.python, _wheel_folder(node)
        )

    def _planned_delivery(self, node: Node) -> Delivery | Unusable | None:
        if node not in self._deliveries:
            try:
                self._deliveries[node] = self._plan_delivery(node)
            except Unusable as refusal:
                self._deliveries[node] = refusal
        return self._deliveries[node]

    def _plan_delivery(self, node: Node) -> Delivery | None:
        folder = supplies_of(self.stack, node.settings)
        if not folder:
            return None
        delivery = Delivery(folder, self.recipe, node, self.surveys[node])
        # The build would come upon a missing source only after other changes.
        for name, source in self.stack.sources.items():
            if not source.version:
                fetch(self.stack, name, node.settings)
        return delivery

    def _unpacked_bytes(self, node: Node) -> int:
        survey = self.surveys[node]
        if delivery := self.delivery(node):
            return estimates.unpacked_bytes(self.stack, delivery.total_bytes)
        if survey["warm"]:
            return 0
        wheels = survey["wheelhouse"]
        return estimates.unpacked_bytes(self.stack, sum(wheels.values()) if wheels else None)

    def _settle_extension(self) -> None:
        """All nodes get the extension or none does, and one that has failed is not compiled unasked."""
        without = [node for node, survey in self.surveys.items() if survey["lacks_extension"]]
        if not without or not self.recipe.extension:
            return
        if extension.is_asked_for(list(self.surveys)) or self.supply.holders(self.recipe.extension):
            self.gaining_extension = without
            self.lacking += without
        else:
            self.lacks_extension = True

    def _missing(self, node: Node) -> list[str]:
        offered = self.platform.offered(map(Path, self.surveys[node]["wheelhouse"] or ()))
        return [str(pin) for pin in self.recipe.pins.values() if pin.key not in offered]

    def _builder(self) -> Node:
        """The first of those with the most memory free, in steps that a passing process does not tip."""
        return max(self.lacking, key=lambda node: self.surveys[node]["free_memory"] // (8 * GIB))

    def _create(self, node: Node) -> None:
        self.install_uv(node)
        node.call(environment.create, self.order(node), self.recipe.lock)

    def _add_source(self, name: str) -> None:
        source, changes = self.stack.sources[name], self.recipe.changes(name)
        if source.version and changes:
            self._everywhere(environment.patch_locked, changes)
        elif source.archive and not source.is_tree:
            wheel = fetch(self.stack, name, self.recipe.origin)
            self.supply.send_file(self.lacking, source.pin, wheel, source.sha256)
            self._everywhere(environment.add_wheel, source.pin, changes)
        elif not source.build:
            self._everywhere(environment.add_checkout, self.send_tree(self.lacking, name))
        key = self.recipe.products.get(name)
        if key and source.needs_build:
            self._compile_once(name, key)
            self.supply.share(self.lacking, key)
            self._everywhere(environment.add_wheel, key, [])
        elif key and not self.lacks_extension:
            self._add_extension(name, key)

    def _add_extension(self, name: str, key: str) -> None:
        try:
            self._compile_once(name, key)
        except Unreachable:
            raise
        except SparkfleetError as error:
            if backend := extension.asking_backend(self.surveys):
                remedy = f"sparkfleet_backend is {backend}, which needs it. `auto` can do without."
                raise SparkfleetError(f"{error}\n{remedy}") from None
            if having := [node for node in self.surveys if node not in self.lacking]:
                reason = f"The release has it on {names(having)}, and must be the same on all nodes."
                raise SparkfleetError(f"{error}\n{reason}") from None
            self.lacks_extension = True
            self.extension_failure = str(error)
            return
        self.supply.share(self.lacking, key)
        self._everywhere(environment.add_extension, key)

    def _leave_out_extension(self) -> None:
        if self.warnings or not self.recipe.builds_fused_kernel:
            lines = [
                "Neither exllamav3's extension nor the fused kernel was built, and the experts need one."
            ]
            lines.append(self.extension_failure or extension.LEFT_OUT)
            lines += [f"{node.name}: {warning}" for node, warning in self.warnings.items()]
            raise SparkfleetError("\n".join(lines))
        self._everywhere(environment.leave_out_extension, extension.LEFT_OUT)

    def _compile_once(self, name: str, key: str) -> None:
        if self.supply.holders(key):
            return
        node = self._builder()
        source, order = self.stack.sources[name], self.order(node)
        order["env"] |= self.compiler_variables(name)
        if source.needs_build:
            node.call(compilers.wheel, order, self.send_tree([node], name), key, node.settings.build_job_gib)
        else:
            node.call(compilers.exllamav3_extension, order, key, node.settings.build_job_gib)
        self.supply.note(node, key)

    def _add_runtime(self, node: Node) -> None:
        order = self.order(node)
        node.call(environment.add_runtime, order, runtime().filename, runtime().wheel())
        if self.recipe.builds_fused_kernel and (
            warning := node.call(compilers.fused_kernel, order, node.settings.build_job_gib)
        ):
            self.warnings[node] = warning

    def _finish(self, node: Node) -> None:
        record = self.recipe.record([self.warnings[node]] if node in self.warnings else [])
        if self.lacks_extension:
            record["lacks_extension"] = True
        compiled = [name for name, source in self.stack.sources.items() if source.needs_build]
        node.call(environment.finish, self.order(node), record, compiled)

    def _everywhere(
        self,
        step: Callable[Concatenate[Layout, Order, Arguments], None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        each(self.lacking, lambda node: node.call(step, self.order(node), *args, **kwargs))

    def _variables(self, node: Node) -> dict[str, str]:
        """They travel as the environment, since an index's URL may hold credentials."""
        settings, origin, folder = node.settings, origin_of(node.settings), _wheel_folder(node)
        variables = {
            "UV_DEFAULT_INDEX": origin.index_url,
            "UV_FIND_LINKS": Path(folder).as_uri() if folder else origin.wheelhouse,
            "UV_PYTHON_INSTALL_MIRROR": settings.python_mirror and settings.python_mirror.get_secret_value(),
        }
        if origin.supplies:
            variables = {"UV_FIND_LINKS": supplies.links(node.layout, self.recipe.group).as_uri()}
        if origin == Origin() and any(pin.version.endswith("+cpu") for pin in self.recipe.pins.values()):
            variables["UV_TORCH_BACKEND"] = "cpu"
        if self.stack.device == "cuda":
            variables["CUDA_HOME"] = str(settings.cuda_home)
            variables["TORCH_CUDA_ARCH_LIST"] = variables["FLASHINFER_CUDA_ARCH_LIST"] = self.stack.cuda.arch
        return {name: value for name, value in variables.items() if value}


def _wheel_folder(node: Node) -> str | None:
    origin = origin_of(node.settings)
    if origin.supplies or not origin.wheelhouse or "://" in origin.wheelhouse:
        return None
    return origin.wheelhouse
