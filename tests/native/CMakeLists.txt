# The C++ core without Python or torch. scripts/test-native drives it.
cmake_minimum_required(VERSION 3.22)
project(torchpace_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CSRC ${CMAKE_SOURCE_DIR}/../../csrc)
add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -g1)
add_link_options(-fsanitize=${SANITIZE})
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS ${CSRC}/trace/*.cpp ${CSRC}/shards/*.cpp)
add_library(core STATIC ${sources} ${CSRC}/metrics/stats.cpp ${CSRC}/device/context.cpp
            ${CSRC}/device/event.cpp ${CSRC}/device/pinned.cpp ${CSRC}/device/runtime.cpp)
target_include_directories(core PUBLIC ${CSRC})
target_include_directories(core SYSTEM PUBLIC ${CUDA_INCLUDE_DIRS})
target_link_libraries(core PUBLIC Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

file(GLOB tests CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit ${tests})
file(GLOB replay CONFIGURE_DEPENDS ${CSRC}/replay/*.cpp)
add_executable(fuzz fuzz.cpp ${replay})
target_link_libraries(unit PRIVATE core)
target_link_libraries(fuzz PRIVATE core)
