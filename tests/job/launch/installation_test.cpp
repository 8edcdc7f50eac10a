#include "job/launch/installation.hpp"

#include <gtest/gtest.h>

#include "scratch_folder.hpp"

namespace moorage {

TEST(Installation, GoesFirstAndOnlyOnce) {
  ScratchFolder folder;
  const std::string guard = folder.write("lib/libmoorage_guard.so", "");
  folder.write("_boot/sitecustomize.py", "");
  const Environment once =
      with_installation({{"PYTHONPATH", "/mine"}, {"LD_PRELOAD", ""}}, folder.path());
  EXPECT_EQ(once.at("PYTHONPATH"), folder.path().string() + "/_boot:/mine");
  EXPECT_EQ(once.at("LD_PRELOAD"), guard);
  EXPECT_EQ(with_installation(once, folder.path()), once);
}

TEST(Installation, AnInnerJobCanSwitchItOff) {
  ScratchFolder folder;
  folder.write("lib/libmoorage_guard.so", "");
  folder.write("_boot/sitecustomize.py", "");
  Environment inner = with_installation({{"LD_PRELOAD", "libmine.so"}}, folder.path());
  inner["MOORAGE_GUARD"] = "off";
  EXPECT_EQ(with_installation(inner, folder.path()).at("LD_PRELOAD"), "libmine.so");
  EXPECT_TRUE(with_installation(inner, folder.path()).contains("PYTHONPATH"));
  inner["MOORAGE_SHARE"] = "none";
  EXPECT_FALSE(with_installation(inner, folder.path()).contains("PYTHONPATH"));
}

TEST(Installation, AFolderWithASpaceIsLinkedOrSearchedAndOneWithAColonRefused) {
  ScratchFolder folder;
  folder.write("my env/lib/libmoorage_guard.so", "");
  setenv("MOORAGE_STATE_DIR", (folder.path() / "state").c_str(), 1);
  const Environment linked = with_installation({}, folder.path() / "my env");
  EXPECT_EQ(linked.at("LD_PRELOAD").find(' '), std::string::npos);
  EXPECT_TRUE(std::filesystem::equivalent(linked.at("LD_PRELOAD"),
                                          folder.path() / "my env/lib/libmoorage_guard.so"));
  EXPECT_EQ(with_installation(linked, folder.path() / "my env"), linked);
  EXPECT_EQ(with_installation({}, folder.path() / "my env", Host::any).at("LD_PRELOAD"),
            "libmoorage_guard.so");

  setenv("MOORAGE_STATE_DIR", (folder.path() / "my state").c_str(), 1);
  const Environment spaced = with_installation({}, folder.path() / "my env");
  unsetenv("MOORAGE_STATE_DIR");
  EXPECT_EQ(spaced.at("LD_PRELOAD"), "libmoorage_guard.so");
  EXPECT_EQ(spaced.at("LD_LIBRARY_PATH"), folder.path() / "my env/lib");
  folder.write("a:b/lib/libmoorage_guard.so", "");
  EXPECT_THROW((void)with_installation({}, folder.path() / "a:b"), Error);
}

TEST(Installation, WithNoPythonPackageLeavesPythonAlone) {
  ScratchFolder folder;
  folder.write("lib/libmoorage_guard.so", "");
  EXPECT_FALSE(with_installation({}, folder.path()).contains("PYTHONPATH"));
  EXPECT_EQ(with_installation({{"PYTHONPATH", "/mine"}}, folder.path()).at("PYTHONPATH"), "/mine");
}

}  // namespace moorage
