"""Getting the library without making a call wait for its build."""

import threading
import warnings

from tilewright.kernels.errors import SetupError
from tilewright.operators import settings
from tilewright.operators.native import build
from tilewright.operators.native.library import Library
from tilewright.operators.settings import Options
from tilewright.results.home import Home


class Loader:
    def __init__(self) -> None:
        self._library: Library | None = None
        self._builder: threading.Thread | None = None
        self._failure: str | None = None

    def library(self, options: Options) -> Library | None:
        """None until it has been built, which this starts if the options allow compiling ahead."""
        if not (self._library or self._builder):
            home = settings.home(options)
            if functions := build.cached(home):
                self._library = Library(functions)
            elif options.precompile and not options.frozen:
                self._builder = threading.Thread(target=self._build, args=(home,), name="tilewright-build", daemon=True)
                self._builder.start()
        return self._library

    def is_ready(self) -> bool:
        """It reports a failed build, once, on the caller's thread."""
        if failure := self._failure:
            self._failure = None
            warnings.warn(f"{failure} Each product costs more host time.", RuntimeWarning, stacklevel=1)
        return self._library is not None

    def _build(self, home: Home) -> None:
        try:
            self._library = Library(build.load(home))
        except SetupError as error:
            self._failure = str(error)
