file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(thinmm PRIVATE ${sources})
