moorage_layer(base DEPENDS moorage_fmt Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(moorage_base PUBLIC MOORAGE_VERSION="${PROJECT_VERSION}")

# home() recognises the installation by this file.
file(WRITE ${MOORAGE_BUILD_HOME}/lib/moorage.version "${PROJECT_VERSION}\n")
install(FILES ${MOORAGE_BUILD_HOME}/lib/moorage.version DESTINATION ${MOORAGE_INSTALL_HOME}/lib)
