# What `cmake --install` puts in place.

include(GNUInstallDirs)

install(TARGETS tonsor tonsor_shared)
install(DIRECTORY include/tonsor TYPE INCLUDE)
