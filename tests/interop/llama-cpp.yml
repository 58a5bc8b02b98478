# The real llama.cpp, which scripts/install-judges.sh installs into a prefix of its own.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=9222=cpu_*
