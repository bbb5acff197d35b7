include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Berth)

install(TARGETS berth_static berth_shared EXPORT BerthTargets)
install(DIRECTORY include/berth TYPE INCLUDE)
if(BERTH_CLI)
    install(TARGETS berth_cli)
endif()

install(EXPORT BerthTargets NAMESPACE Berth:: DESTINATION ${package_dir})
write_basic_package_version_file(BerthConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/BerthConfig.cmake ${PROJECT_BINARY_DIR}/BerthConfigVersion.cmake
        DESTINATION ${package_dir})

# The paths are relative to the file, so `cmake --install --prefix` and moving the tree both work.
file(RELATIVE_PATH includedir_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/berth.pc.in berth.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/berth.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
