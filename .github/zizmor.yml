rules:
  unpinned-uses:
    config:
      policies: # these publishers may be named by a version tag; any other action needs a commit's hash
        actions/*: ref-pin
        mamba-org/*: ref-pin
