#include "runtime/reports/naming.hpp"

#include <gmock/gmock.h>

namespace moorage::lines {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

Frame installed(const std::string& file, const char* function = "f") {
  return {"/env/lib/python3.12/site-packages/" + file, 7, function};
}

TEST(Naming, TheProgramsInnermostLineIsNamedAndPlumbingIsLeftOut) {
  const Stack stack = python_stack_of({{"/job/train.py", 30, "<module>"},
                                       {"/job/train.py", 12, "step"},
                                       installed("torch/nn/module.py"),
                                       installed("transformers/gpt2.py", "forward"),
                                       {"/tmp/torchinductor_ann/ab/c.py", 90, "call"},
                                       installed("torch/nn/linear.py", "linear"),
                                       installed("moorage/adapters/torch.py")},
                                      "torch", true);
  EXPECT_EQ(stack.place, "/job/train.py:12");
  EXPECT_THAT(stack.frames,
              ElementsAre("<module> (/job/train.py:30)", "step (/job/train.py:12)",
                          "forward (transformers/gpt2.py:7)", "linear (torch/nn/linear.py:7)",
                          "(native thread)", "torch"));
}

TEST(Naming, AProgramWithNoFileOfTheUsersStillGetsAUsefulLine) {
  const auto place = [](std::vector<Frame> frames) {
    frames.push_back(installed("torch/functional.py"));
    return python_stack_of(std::move(frames), "torch", false).place;
  };
  EXPECT_EQ(place({{"/env/bin/vllm", 8, "<module>"}, installed("vllm/cache.py")}),
            "vllm/cache.py:7");
  EXPECT_EQ(place({{"<string>", 3, "<module>"}, {"<eval_with_key>.1", 5, "forward"}}),
            "<string>:3");
  EXPECT_EQ(place({installed("IPython/shell.py"), {"<ipython-input-2-ab>", 1, "<module>"}}),
            "<ipython-input-2-ab>:1");
  EXPECT_EQ(place({}), "torch/functional.py:7");
}

TEST(Naming, ADeepStackIsCutAroundTheLineThatIsNamed) {
  std::vector<Frame> frames(200, installed("deep/recursion.py"));
  frames[100] = {"/job/train.py", 5, "hook"};
  const Stack stack = python_stack_of(frames, "torch", true);
  EXPECT_LE(stack.frames.size(), status::Profile::kMostFrames);
  EXPECT_THAT(stack.frames, Contains("hook (/job/train.py:5)"));
}

}  // namespace
}  // namespace moorage::lines
