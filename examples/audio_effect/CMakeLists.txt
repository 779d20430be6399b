cmake_minimum_required(VERSION 3.16)
project(audio_effect LANGUAGES C CXX)

set(MODEL "" CACHE PATH "The folder that frozen.save wrote")
add_subdirectory(${MODEL} model)

add_executable(process process.c)
target_link_libraries(process PRIVATE overdrive)
