# Run by CPack on the finished package. CPack always adds scripts that call ldconfig, where Debian
# wants only the trigger.

set(tree ${CPACK_TOPLEVEL_DIRECTORY}/unpacked)
execute_process(COMMAND dpkg-deb --raw-extract ${CPACK_PACKAGE_FILES} ${tree}
                COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE ${tree}/DEBIAN/postinst ${tree}/DEBIAN/postrm)
execute_process(COMMAND chmod 755 ${tree} ${tree}/DEBIAN COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND dpkg-deb --root-owner-group --build ${tree} ${CPACK_PACKAGE_FILES}
                OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
