// What pytest-benchmark timed on the CPU.

VIEWS.push({ name: "host", title: "Host", ofRun: false, applies: () => DATA.host.length, show: showHost });

function showHost() {
  return [
    heading("Time on the host"),
    note("Timed by pytest-benchmark, in µs."),
    sortableTable("host", [
      { title: "Benchmark", field: "name", className: "name" },
      { title: "Median", field: "median_us", show: micros },
      { title: "Least", field: "min_us", show: micros },
      { title: "Interquartile range", field: "iqr_us", show: micros },
      { title: "Rounds", field: "rounds", show: whole },
      { title: "File", field: "source", className: "minor" },
    ], DATA.host),
  ];
}
