add_subdirectory(stand_in)
