"""From a fusion group to machine code: loop IR, C emitter, build and cache."""
